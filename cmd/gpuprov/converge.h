/*
 * converge.h - what apply, destroy and gc share: the question, the signals and the ending.
 */
#pragma once

#include "cmd/gpuprov/command.h"

/* Returns the exit status. */
int converge(const struct registry *registry, const struct arguments *arguments, enum goal goal);
