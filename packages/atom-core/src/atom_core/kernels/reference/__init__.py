"""Plain torch. This back end defines what each op means."""
