"""Designs made from another by calibration, or by adjustment for nonresponse."""
