"""The intermediate representation: data types, dimensions, weights, and graphs of immutable nodes."""
