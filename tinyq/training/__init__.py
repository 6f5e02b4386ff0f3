"""train_mnist, its recipes, and the experiments built on it."""
