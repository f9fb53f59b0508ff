#pragma once

// Everything for training on several ranks.

#include "functional.h"
#include "mesh.h"
#include "parallel.h"
#include "planner.h"
#include "process_group.h"
#include "vocabulary_loss.h"
#include "weight_slicer.h"
#include "world.h"
