#pragma once

// Everything for training on several ranks.

#include "mesh.h"
#include "parallel.h"
#include "process_group.h"
#include "world.h"
