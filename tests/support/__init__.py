"""Builders and checks that all tests share."""
