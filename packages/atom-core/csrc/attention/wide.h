// Attention in which many queries all see the same keys, as the patches of an image do.
#pragma once

#include "attention/paged.h"

namespace atom {

// The keys are the one page of `attention`, whose plan is not used.
bool suits_wide(const PagedAttention& attention);
void attend_wide(Team& team, const PagedAttention& attention);

}  // namespace atom
