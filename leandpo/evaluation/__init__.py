"""From finished runs to samples, figures and new preference data."""
