"""Tools that run one graph on several backends."""
