def reward(solution_str, **_):
    return sum(each.isascii() and each.isalpha() for each in solution_str) / 4
