"""Which backend runs a graph: the candidates, and the checking and timing of them."""
