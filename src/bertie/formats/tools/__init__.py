"""The exports of labelling tools. Each reader turns one tool's records into our own columns.

A reader takes a table, and gives it back unchanged if it is not from that tool. It knows no task:
it gives all that the export has, and names the columns of its `annotations`. The tools that write
files of their own kind, such as brat and Rasa, are opened in `sources.py`.
"""
