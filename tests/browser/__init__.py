"""Tests in a real browser. It is a package so that the browser and the server stop when its tests end."""
