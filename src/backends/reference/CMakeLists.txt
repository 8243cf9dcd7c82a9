packdot_layer(reference
  SOURCES attention.cpp backend.cpp delta_net.cpp elementwise.cpp experts.cpp image.cpp indexer.cpp linear.cpp
          pages.cpp rope.cpp shortlist.cpp
  USES packdot_ops)
