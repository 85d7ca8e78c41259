"""From files of conversations to tokens and their targets. docs/data.md says what is read."""
