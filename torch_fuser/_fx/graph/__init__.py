"""Questions about an ATen graph, and the tools that rewrite one."""
