"""An installed app: how it is loaded, and which code is its own."""
