"""Options, the training loop, evaluation, a run's folder, and the benchmark."""
