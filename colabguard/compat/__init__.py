"""The private names that colabguard uses of what it is built on. A library's are in its own folder."""
