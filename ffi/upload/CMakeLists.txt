# The upload's pipeline, without its handlers. It needs nothing of XLA.
add_library(pipeline OBJECT convert.cc device.cc driver.cc exchange.cc pinned_pool.cc source.cc
                            tiling.cc transfer.cc view.cc workers.cc)
target_include_directories(pipeline PUBLIC .)
target_link_libraries(pipeline PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
