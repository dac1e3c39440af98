import enum


class Mode(enum.Enum):
    LOWER = 0
    SYMMETRIC = 1
