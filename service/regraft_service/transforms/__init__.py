"""The built-in transforms, one family a module. The registry imports every module here."""
