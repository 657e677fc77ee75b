"""Build in a new folder each time: setuptools would ship whatever an old build/ still holds."""

from tempfile import TemporaryDirectory

from setuptools import setup

with TemporaryDirectory() as folder:
    setup(options={"build": {"build_base": folder}})
