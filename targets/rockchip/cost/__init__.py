"""How long a Rockchip NPU takes for a node, or for a row of its compiler's table."""
