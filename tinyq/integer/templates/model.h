/* Written by tinyq: a quantized network in integer arithmetic alone. */
#ifndef ${NAME}_MODEL_H
#define ${NAME}_MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_INPUTS ${inputs}
#define ${NAME}_CLASSES ${classes}
#define ${NAME}_SCORE_BITS (${score_bits}) /* a score is the logit times 2 to this power */

/* An input is ${NAME}_INPUTS values from ${lowest} to ${highest}, row by row. Others are clipped.
 * Both functions work in static memory: do not call them from two threads at once. */

/* Write ${NAME}_CLASSES scores. */
void ${name}_scores(const ${input_type} *input, int32_t *scores);

/* Return the class with the highest score, the first on a tie. */
int ${name}_predict(const ${input_type} *input);

#ifdef __cplusplus
}
#endif

#endif
