"""The subcommands other than `train` and `eval`: arguments in, a call or two, a result out."""
