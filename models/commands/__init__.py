"""The subcommands that need a model."""
