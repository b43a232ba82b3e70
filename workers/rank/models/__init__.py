"""The model families: their layers, and how a rank loads its share of the weights."""
