"""`make thorough` runs what would keep CI past its half hour."""

from hypothesis import settings


def is_thorough():
    return settings.get_current_profile_name() == "long"
