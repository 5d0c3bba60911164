"""The marginalized transition and latent variable model for series of binary responses.

With z standard normal, and no previous response counted as 0::

    logit P(y_j = 1)              = eta_j
    logit P(y_j = 1 | y_{j-1}, z) = Delta_j + gamma_j y_{j-1} + sigma_j z

Delta_j is whatever makes the second line average to the first.
"""
