"""What every model is built on: `Family` builds its modules, and `LanguageModel` runs them for a host."""
