"""Clients, verified downloads and uploads."""
