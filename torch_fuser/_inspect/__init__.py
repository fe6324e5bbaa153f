"""explain, compare and the demo: what was fused, and how fast it runs."""
