"""Array kernels: arrays in, arrays out, with no knowledge of frames, formulas or designs."""
