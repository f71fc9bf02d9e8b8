"""From a model's name to a `Scorer` on the devices. Start at loading.py."""
