#include "command.h"

int main(int argc, char** argv) { return packdot::cli::command({argv + 1, argv + argc}); }
