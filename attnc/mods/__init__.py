"""From a `mask_mod` or a `score_mod`, as FlexAttention takes them, to a spec's statements.

recording    runs a mod on stand-ins at every call, which gives its steps and its tensors
compiling    the same, under torch.compile
translation  from steps to statements, which are kept
operators    what each of torch's operators means, on terms and on small arrays of them
tables       captured tensors, and indexing
terms        torch's numbers as the language's, with the ranges that show them to be equal
printing     the text
"""
