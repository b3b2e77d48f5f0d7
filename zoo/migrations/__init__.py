"""Upgrades what earlier releases stored, as each file is opened. The rest of the package knows only today's formats.

Each module holds plain functions on plain data, for one kind of file.
"""
