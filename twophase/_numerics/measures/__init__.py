"""Kernels of the measures of prediction. Each gives an estimate with its influence values."""
