"""The fork server, which has imported the script's libraries so that a restart need not.

It follows the first attempt's imports as they happen, so it is ready by the first step. With no idle core, that
lengthens the first start. Later launches reuse the list, and start from the fork server.

Modules that read the rank get a fork server for each local rank. To reload them in the worker would leave stale values
in every module that had imported from them.
"""
