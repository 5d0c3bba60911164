"""What every proportional-hazards fit shares: baselines, risks and competing events."""
