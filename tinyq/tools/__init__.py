"""Tools around a model: checkpoints, diagnose, summary, plots and the gradient suite."""
