"""Find, load and adapt a model: all that training, export and inference share."""
