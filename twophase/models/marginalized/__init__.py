"""The marginalized transition and latent variable model for repeated binary responses."""
