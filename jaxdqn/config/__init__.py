"""Settings, and the flags and flagfiles that spell them."""
