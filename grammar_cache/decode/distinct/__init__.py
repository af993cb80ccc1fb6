"""Keeps a key from coming twice in an object, and an item from coming twice in a set.

A set is a list with `uniqueItems`. A repeat is either masked or retracted: the model may finish it,
and it is then removed with its comma. A comma whose item can be retracted is called excused.
"""
