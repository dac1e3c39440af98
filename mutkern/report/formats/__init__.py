"""A report in the forms that other programs read. Whatever text it holds stays text in each."""
