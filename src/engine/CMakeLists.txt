find_package(Threads REQUIRED)
packdot_layer(engine
  SOURCES batcher.cpp channel.cpp engine.cpp job.cpp prefix_cache.cpp scheduler.cpp sizing.cpp
  USES packdot_models Threads::Threads)

if(TARGET packdot_hub)
  target_sources(packdot_engine PRIVATE open_image_model.cpp open_model.cpp)
  target_link_libraries(packdot_engine PUBLIC packdot_hub)
endif()
