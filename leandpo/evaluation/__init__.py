"""From finished runs to samples, figures and new preference data. Training imports nothing from here."""
