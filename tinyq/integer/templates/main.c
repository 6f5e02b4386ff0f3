/* Written by tinyq, as an example. Remove this line, and no later export will replace the file.
 * It reads inputs of ${NAME}_INPUTS bytes each, and prints each one's label and scores:
 *
 *     cc -O2 -o predict main.c ${name}.c
 *     ./predict < inputs.bin
 */
#include <stdio.h>

#include "${name}.h"

int main(void)
{
    static ${input_type} input[${NAME}_INPUTS];
    int32_t scores[${NAME}_CLASSES];
    size_t count;

    while ((count = fread(input, 1, sizeof input, stdin)) == sizeof input) {
        ${name}_scores(input, scores);
        printf("%d:", ${name}_predict(input));
        for (int32_t i = 0; i < ${NAME}_CLASSES; i++)
            printf(" %ld", (long)scores[i]);
        printf("\n");
    }
    if (count != 0)
        fprintf(stderr, "The last input is cut short: each takes %ld bytes.\n", (long)sizeof input);
    return count != 0;
}
