"""The `atom` command. Each subcommand imports what it needs, so that the others start at once."""
