"""Tables and pages. Text from users passes through `one_line` or an escape before it is shown."""
