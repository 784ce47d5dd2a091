"""The adapters for what surrounds attention and the experts: norms, RoPE, gates, routers and residual sums."""
