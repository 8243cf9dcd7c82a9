packdot_layer(engine SOURCES open_image_model.cpp open_model.cpp USES packdot_hub packdot_models)
