"""The workers that scalemark starts, each in its framework's own interpreter. Internal.

Everything here stays valid on Python 3.10 and NumPy 1.23, which MXNet needs.
"""
