"""A module for each format. It loads the format's libraries only when it reads a file."""
